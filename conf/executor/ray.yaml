# Ray actors: on an embedded Ray, or on the cluster at executor.address.
