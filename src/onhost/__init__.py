"""What runs on a GPU host. Standard library only, Python 3.9 and later."""
