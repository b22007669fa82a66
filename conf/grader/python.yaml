# The number that a function of your own returns.
kind: python
function: null
extract: null
category: null
pass_score: null
timeout_s: 10.0
