"""Resizes an 8-bit image to the very bytes that Pillow's bicubic filter gives."""
