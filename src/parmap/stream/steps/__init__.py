"""What can be done to a stream, a kind of step or operation a file."""

from parmap.released_names import provide_old_modules

provide_old_modules(__name__)
