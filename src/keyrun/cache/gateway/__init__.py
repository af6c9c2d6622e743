"""`keyrun cache exec`: a loopback gateway that holds a job's identity, and turns an outage into misses."""
