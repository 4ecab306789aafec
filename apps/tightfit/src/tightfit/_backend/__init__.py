"""Puts the stages around Dynamo and AOTAutograd."""
