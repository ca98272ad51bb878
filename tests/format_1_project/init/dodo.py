from pipeline.tasks.handover import hand_over

hand_over()
