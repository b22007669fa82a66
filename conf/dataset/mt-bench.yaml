# The 80 two-turn questions of MT-bench, by LMSYS (Apache-2.0), at its protocol's temperatures.
kind: mt-bench
prompt: null
template: null
template_file: null
chat: true
regenerate: last
chat_columns: true
continuations: null
continue_final: false
