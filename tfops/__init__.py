from tfops import raw
from tfops.raw._kernel import without_xla
