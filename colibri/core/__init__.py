"""Pure, synchronous building blocks: formats, hashes, trees and notes. No I/O."""
