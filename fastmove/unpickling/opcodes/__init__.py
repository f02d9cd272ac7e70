"""Reading a pickle without running it: decoding, scanning, cutting and listing."""
