"""Builders of healthy and faulty models, each with its known answer."""
