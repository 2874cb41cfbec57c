"""Text as every part of actcache must agree on it: roles, words, and the spelling of tokens."""
