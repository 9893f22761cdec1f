"""Find the fastest tiles for one deployment on this GPU. docs/tuning.md describes the method.

session      one run of `dsv4-rocm tune`, from the deployment to the file
deployment   the calls in its steps, and the launches of its self-check
thresholds   the sizes at which one method gives way to another
search       which candidate is tried next, and whether it is kept
candidates   the tiles worth trying in one place of a table, beginning with its `shapes`
work         the calls that are timed, and the places that each reads
pool         the processes that compile and time, each of which is a `worker`
timer        checks a call and times it, on the `inputs` that it would get in a server
comparison   AITER against Triton
report       the tables
"""
