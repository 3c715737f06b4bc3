"""All that differs between operating systems. No other package reads /proc, tests the platform, or makes such calls.

Linux has everything. Where another system lacks a call, the function says what it does in its place.
"""
