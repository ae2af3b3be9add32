"""Attacks: generators that propose candidates for one image and hear the answers."""
