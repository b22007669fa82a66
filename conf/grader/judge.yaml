# The verdicts of another job, which read this run with dataset=run.
kind: judge
run: null
verdicts: {}
extract: null
category: null
pass_score: null
timeout_s: 10.0
