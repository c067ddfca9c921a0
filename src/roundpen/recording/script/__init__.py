"""A recorded run as one plain Python script.

`steps` splits the run's calls into statements, and `dependencies` finds the earlier statements that each one needs.
`source` writes the chosen statements out, with the parts of `runtime` that they use. `trial` runs that script in a
fresh sandbox, and `export` keeps more steps until its outputs are the recorded ones.
"""
