"""Ways to see inside: listings, pictures, profiles, and the search for the first NaN.

`compiled` imports these modules when they are first asked for, so they add nothing to a start.
"""
