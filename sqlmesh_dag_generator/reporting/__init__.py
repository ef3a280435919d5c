"""Views of events: the log's story, sinks, the timeline and the reader."""
