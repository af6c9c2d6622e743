"""The pages that a server, or `keyrun console`, shows in a browser."""
