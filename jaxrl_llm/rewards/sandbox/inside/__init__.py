"""The code that runs in a sandbox, as the top-level package `inside`. It may import only the standard library.

`supervisor` forks a confined process for each job. That process runs either generated code (`candidate`) or a
dataset's tests (`tester`). `wire` carries values between the two, and `ending` lists their exit statuses.
"""
