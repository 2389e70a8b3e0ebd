-- Every job must name a constraint, and ask for half an hour or more.
function slurm_job_submit(job)
  if not job.features or job.time_limit < 30 then return slurm.ERROR end
  return slurm.SUCCESS
end

function slurm_job_modify() return slurm.SUCCESS end
