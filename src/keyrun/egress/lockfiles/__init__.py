"""The checksums in each ecosystem's lockfiles."""
