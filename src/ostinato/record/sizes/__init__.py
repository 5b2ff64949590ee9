"""From a recording for fixed sizes to one for any, by rehearsing the call over symbols."""
