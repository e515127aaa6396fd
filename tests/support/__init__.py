"""The code that several test modules share: data generators, references and assertions."""
