"""`keyrun pool host`: the machine that runs a pool's runners. `inside` is copied into each sandbox."""
