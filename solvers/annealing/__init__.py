"""Simulated annealing over schedules, compiled by Numba."""
