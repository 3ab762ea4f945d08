"""What tools/install.sh runs. It has only the standard library, and must get far enough on Python 3.8 to refuse."""
