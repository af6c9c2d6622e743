"""The agent in a guest. The host hands these files over at boot, so an image outlasts keyrun's releases.

They run on the image's Python, and may import only its standard library and each other.
"""
