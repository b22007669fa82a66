"""The definition of the Gumbel noise G(seed, index, token), which every device computes to the same bits.

1. Philox4x32-10 (Salmon et al. 2011), keyed by the seed's low and high words, turns the counter
   `(token // 64 * 16 + token % 16, index, 0, 0)` into four words. The token's is word `token // 16 % 4`.
2. `w = min((float32(word) + 0.5) * 2**-32, 1 - 2**-24)` lies strictly between 0 and 1. Small values, which give
   the large noise that lets a rare token win, keep all 32 bits.
3. `G = -log(-log(1 - w))`. `log(x)` writes x as `(1 + f) * 2**e` with `1 + f` in [sqrt(1/2), sqrt(2)), and is
   `fma(e, LN2, fma(f * f, P(f), f))`, where P is Horner's rule over LOG_TERMS with fused multiply-adds.
   For `w < SMALL` the inner logarithm takes `f = -w` and `e = 0`, as `1 - w` would round.

All arithmetic is float32, rounded to nearest, and fused only where written.
"""

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

SMALL = 0.25
BELOW_ONE = 1 - 2.0**-24
LN2 = 0.6931471805599453
SQRT_HALF_BITS = 0x3F3504F3
LARGEST = 22.875  # no G is greater

# A least-squares fit of (log(1 + f) - f) / f**2 at Chebyshev nodes, highest power first.
LOG_TERMS = (
    -0.07866668,
    0.12821749,
    -0.13101634,
    0.14189,
    -0.166276,
    0.20001969,
    -0.25000772,
    0.33333322,
    -0.49999997,
)
