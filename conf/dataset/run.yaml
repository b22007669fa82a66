# The completions of an earlier run, whose folder is dataset.path.
kind: run
prompt: null
template: null
template_file: null
chat: true
regenerate: last
chat_columns: true
continuations: null
continue_final: false
