"""What a mask says, whatever form it came in."""
