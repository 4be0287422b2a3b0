"""Writes a traced function as an ONNX model. Only `to_onnx` imports this, and with it the `onnx` library.

A trace holds for a class of sizes, so `variants` traces the function until the free axes are covered, and `equality`
finds the traces that can share one graph. `preparation` rewrites each graph into what ONNX has: `layers` become
standard `operators`, and `formulas` and `routines` spell out the primitives that it lacks. `translation` makes ONNX
nodes of the result, in a `block`. `model` joins the variants behind a test of their `sizes`, and `files` writes it.
"""
