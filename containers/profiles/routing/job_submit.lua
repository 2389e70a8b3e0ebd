-- A job that is too long for the default partition is sent to another.
function slurm_job_submit(job)
  if not job.partition and job.time_limit > 30 then job.partition = "grace" end
  return slurm.SUCCESS
end

function slurm_job_modify() return slurm.SUCCESS end
