# 1 if the answer is the same text as the right one, else 0.
kind: exact
answer: answer
extract: null
category: null
pass_score: null
timeout_s: 10.0
