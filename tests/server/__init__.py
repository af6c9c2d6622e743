"""A package, so that its shared servers stop when pytest goes on to other tests."""
