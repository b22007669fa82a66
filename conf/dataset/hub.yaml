# A dataset of the Hugging Face hub, named by dataset.name, or a folder that `datasets` reads.
kind: hub
name: null
config: null
split: null
revision: null
prompt: null
template: null
template_file: null
chat: true
regenerate: last
chat_columns: true
continuations: null
continue_final: false
