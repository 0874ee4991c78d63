"""What the implementations for Hopper share: TMA, `wgmma`, and a pipeline over boxes."""
