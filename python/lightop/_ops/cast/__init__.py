"""Casts"""
