# Your own rows, from dataset.path.
kind: file
format: null
encoding: null
prompt: null
template: null
template_file: null
chat: true
regenerate: last
chat_columns: true
continuations: null
continue_final: false
