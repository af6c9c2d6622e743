"""Each registry's protocol, served from this machine's upstreams. Only addresses that a route builds are fetched."""
