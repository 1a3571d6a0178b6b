"""The mixed-integer program, and the back ends that solve or relax it."""
