"""The benchmark's own HTTP client, since no library gives the kernel's receive times."""
