# 1 if math-verify finds the answer equal to the right one, else 0.
kind: math
answer: answer
extract: null
category: null
pass_score: null
timeout_s: 10.0
