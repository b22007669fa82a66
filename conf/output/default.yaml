# Without a dir, each job gets a new dated folder under outputs/.
dir: null
shard_rows: null
export: []
reuse: []
parse: false
