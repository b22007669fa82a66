"""The specification of the numerics `exact-1`: plain, slow code, whose bits every device must give."""
