# A new dated folder under outputs/.
