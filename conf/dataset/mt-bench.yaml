# The 80 two-turn questions of MT-bench, by LMSYS (Apache-2.0), at its protocol's temperatures.
