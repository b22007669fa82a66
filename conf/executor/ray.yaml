# Ray actors: on an embedded Ray, or on the cluster at executor.address.
kind: ray
workers: null
address: null
wait_s: 600.0
hang_s: 300.0
use_cpu_nodes: false
