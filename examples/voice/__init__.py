"""A voice agent on Pipecat, with Whisper, a small language model and Piper, all on the CPU."""
