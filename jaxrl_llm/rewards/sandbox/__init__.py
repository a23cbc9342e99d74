"""The sandbox in which the code rewards and the Python tool run generated code.

`box` starts sandboxes and sends them jobs, `confinement` says which files and system calls a sandbox has, and `inside`
is the code that runs in a sandbox. docs/reference/sandbox.md has the threat model.
"""
