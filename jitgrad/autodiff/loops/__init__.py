"""The rules of loops and branches.

Each gradient applies the body again and differentiates that copy (`replay`), so a loop needs to store only its carries.
Of a buffer it stores only what each step read. `reverse` and `branches` are the gradients, and `forward` carries
tangents; both kinds of loop keep their gradients and masks in a `linear` state. `segments` takes over a scan whose
history is too large, and `batching` serves `vmap`.
"""
