"""What the plugins share. Nothing here knows any one engine.

Before a plugin takes over, `guard` checks that the engine has what it needs, and finds what it does
not know. On a release that `engine` does not recognise, `trial` compares the two samplers. `ranks`
then lets all the ranks of a model take the same decision. `faults` reports flagged requests.
"""
