"""The parts that parallel and recurrent models share, around the inner attention."""
