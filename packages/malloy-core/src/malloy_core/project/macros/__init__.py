"""SQL macros. A file's calls are expanded before it is parsed, so nothing else knows of them.

An expansion takes one line, which keeps the file's line numbers. These modules import sqlglot.
"""
