"""Complex numbers as pairs of real ones. This is the first pass, so no other pass and no kernel meets them."""

from jitgrad.lower.complex.splitting import in_real_numbers, mark_complex

__all__ = ["in_real_numbers", "mark_complex"]
